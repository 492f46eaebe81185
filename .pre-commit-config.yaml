repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: &ruff ["ruff~=0.17.8"]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: *ruff
        types: [python]
      # mypy needs the library's dependencies, so it runs in the Makefile's environment.
      - id: mypy
        name: mypy
        entry: make types
        language: system
        files: ^(jax_sgmc_data/.*\.py|pyproject\.toml)$
        pass_filenames: false
