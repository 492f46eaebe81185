"""Each script runs on jax-sgmc and on this library, and must observe the same."""

import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compat.scripts import RANDOM_OPTIONS, arrays, blocks, counter, run

KINDS = ["NumpyDataLoader", "DeviceNumpyDataLoader"]


def form(tree):
    """Everything about a tree but its values."""
    return jax.tree.map(lambda x: f"{isinstance(x, jax.Array)} {x.dtype}{x.shape}", tree)


def exact(tree):
    return form(tree), jax.tree.map(lambda x: x.tolist(), tree)


def three(info):
    return info.observation_count, exact(info.mask), info.batch_size


@pytest.fixture
def same(original, ours):
    def compare(script):
        expected = script(original)
        assert script(ours) == expected
        return expected

    return compare


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("kind", KINDS)
def test_descriptions_of_the_data(same, kind):
    def script(lib):
        loader = getattr(lib, kind)(**arrays(), listed=[0.5] * 10)
        return (
            loader.static_information,
            loader._format,
            exact([loader.reference_data, loader.initializer_batch(), loader.initializer_batch(3)]),
            [isinstance(loader, base) for base in (lib.HostDataLoader, lib.DeviceDataLoader)],
            getattr(lib, kind)().static_information,
        )

    same(script)


def test_batch_format_and_tree_helpers(same):
    def script(lib):
        spec, info = lib.NumpyDataLoader(**arrays()).batch_format(2, 3)
        picked = [lib.tree_index(arrays(), i) for i in (4, np.array([5, 1]), slice(2, 4))]
        return spec, three(info), exact(picked), lib.tree_dtype_struct(arrays())

    same(script)
    same(lambda lib: (lib.CacheState._fields, tuple(lib.CacheState())))


@pytest.mark.parametrize("copy", [True, False])
def test_copy_decides_whether_later_writes_show(same, copy):
    def script(lib):
        x = np.zeros(4, np.float32)
        loader = lib.NumpyDataLoader(copy=copy, x=x)
        x += 1
        return exact(loader.get_batches(loader.register_ordered_pipeline(1, 2)))

    same(script)


@pytest.mark.parametrize(("cache_size", "mb_size"), [(1, 3), (3, 3), (7, 4), (2, 5), (2, 10)])
def test_ordered_blocks_are_equal(same, cache_size, mb_size):
    def script(lib):
        loader = lib.NumpyDataLoader(**arrays())
        chain = loader.register_ordered_pipeline(cache_size, mb_size)
        return chain, exact([loader.get_batches(chain) for _ in range(5)])

    same(script)


@pytest.mark.parametrize("options", RANDOM_OPTIONS)
def test_random_blocks_have_the_same_form_masks_and_coverage(same, options):
    def script(lib):
        loader = lib.NumpyDataLoader(**arrays())
        x, mask = blocks(loader, loader.register_random_pipeline(4, 3, **options), 10)
        whole_epochs = (np.sort(x[mask].reshape(-1, 10)) == np.arange(10)).all()
        block = loader.get_batches(0)
        aligned = exact(block[0]["y"][..., 1, 0].astype(int)) == exact(block[0]["x"])
        return form(block), mask.tolist(), set(x.flat), whole_epochs, aligned

    assert same(script)[3:] == (bool(options), True)


@pytest.mark.parametrize("options", RANDOM_OPTIONS)
def test_seeds_decide_the_sequence_and_cache_sizes_do_not(same, options):
    def script(lib):
        loader = lib.NumpyDataLoader(**arrays())
        seeds = [{}, {}, {"seed": 0}, {"seed": np.int8(1)}, {"seed": 2**70}, {"seed": [1, 2]}]
        seeds += [{"seed": [1, 2]}, {"seed": None}, {"seed": None}, {"unknown": 3}]
        drawn = []
        for i, seed in enumerate(seeds):
            cache_size = (2, 3, 12)[i % 3]
            chain = loader.register_random_pipeline(cache_size, 3, **options, **seed)
            drawn.append(blocks(loader, chain, 12 // cache_size)[0].tolist())
        return [drawn.index(x) for x in drawn]

    assert same(script) == [0, 1, 0, 1, 4, 5, 5, 7, 8, 9]


@pytest.mark.parametrize("options", RANDOM_OPTIONS)
def test_checkpoint_sets_up_a_newly_registered_chain(same, options):
    def script(lib):
        old, new = (lib.NumpyDataLoader(**arrays()) for _ in range(2))
        chains = old.register_random_pipeline(3, 3, **options), old.register_ordered_pipeline(3, 3)
        others = new.register_random_pipeline(1, 2, seed=9), new.register_ordered_pipeline(3, 3)
        seen = []
        for chain, other in zip(chains, others, strict=True):
            old.get_batches(chain)
            seen.append(new.load_state(other, old.save_state(chain)))
            seen.append(exact(blocks(new, other, 3)) == exact(blocks(old, chain, 3)))
        return seen

    assert same(script) == [None, True, None, True]


def test_compiled_chain_resumes_by_id_where_a_cache_ends(same):
    def script(lib):
        def start():
            loader = lib.NumpyDataLoader(**arrays(50))
            init_fn, batch_fn, _ = lib.random_reference_data(loader, 4, 3)
            return loader, batch_fn, init_fn(shuffle=True)

        loader, batch_fn, state = start()
        state, first = run(batch_fn, state, 8)
        saved = loader.save_state(state.chain_id)
        expected = run(batch_fn, state, 8)[1][0]
        loader, batch_fn, state = start()
        loader.load_state(state.chain_id, saved)
        x = run(batch_fn, state, 12)[1][0]
        # The block that init_fn had already fetched comes first.
        return exact(x[:4]) == exact(first[0][:4]), exact(x[4:]) == exact(expected)

    assert same(script) == (True, True)


@pytest.mark.parametrize("options", RANDOM_OPTIONS)
def test_compiled_host_chain(same, options):
    def script(lib):
        loader = lib.NumpyDataLoader(**arrays())
        init_fn, batch_fn, release = lib.random_reference_data(loader, 3, 3, verify_calls=True)
        init_fn()
        state, (x, mask) = run(batch_fn, init_fn(seed=5, **options), 7)
        by_hand = blocks(loader, loader.register_random_pipeline(7, 3, seed=5, **options), 1)
        state, (batch, info) = batch_fn(state, information=True)
        state, plain = batch_fn(state)
        return (
            form([batch, plain, state.cached_batches, state.valid]),
            exact([mask, state.current_line, state.cached_batches_count, state.chain_id]),
            three(info),
            x.tolist() == by_hand[0].tolist(),
            release(),
        )

    assert same(script)[3]


def test_device_chain(same):
    def script(lib):
        loader = lib.DeviceNumpyDataLoader(**arrays())
        init_fn, batch_fn, release = lib.random_reference_data(loader, 1, 3)
        keys = [{}, {"key": jax.random.PRNGKey(0)}, {"key": jax.random.key(1)}, {"seed": 4}]
        draw = jax.jit(lambda state: run(batch_fn, state, 30)[1][0])
        drawn = [draw(init_fn(**key)).tolist() for key in keys]
        _, (batch, info) = batch_fn(init_fn(), information=True)
        key, (large, _) = loader.get_random_data(jax.random.PRNGKey(2), 20)
        return (
            [drawn.index(x) for x in drawn],
            set(np.ravel(drawn)),
            form([batch, large, key]),
            three(info),
            exact(loader.get_full_data()),
            release(),
        )

    assert same(script)[0] == [0, 0, 2, 0]


def per_row(batch, carry):
    return {"double": 2 * batch["y"], "x": batch["x"]}, carry + 1


def per_batch(batch, mask, carry):
    return (mask, jnp.where(mask, batch["x"], 0).sum()), carry + mask.sum()


def with_information(batch, mask, carry):
    batch, info = batch
    return (batch["x"], info.mask, mask), carry + info.observation_count * info.batch_size


FUNCTIONS = [
    (per_row, {}),
    (per_batch, {"masking": True}),
    (with_information, {"masking": True, "information": True}),
]


@pytest.mark.parametrize(("fun", "options"), FUNCTIONS)
def test_repeated_full_passes_on_the_host(same, fun, options):
    def script(lib):
        loader = lib.NumpyDataLoader(**arrays())
        init_fn, map_fn, _ = lib.full_reference_data(loader, 3, 3)
        mapper_fn, _ = lib.full_data_mapper(loader, 3, 3)

        @jax.jit
        def both(state):
            return map_fn(fun, state, 0, **options), mapper_fn(fun, 0, **options)

        (state, first), second = jax.block_until_ready(both(init_fn()))
        (state, third), fourth = both(state)
        return exact([first, second, third, fourth, state.chain_id])

    same(script)


@pytest.mark.parametrize(("fun", "options"), FUNCTIONS[:2])
@pytest.mark.parametrize("offset", [0, 8])
def test_full_pass_on_the_device(same, fun, options, offset):
    def script(lib):
        # jax-sgmc takes the cache size for the batch size here, so the two are equal.
        init_fn, map_fn, _ = lib.full_reference_data(lib.DeviceNumpyDataLoader(**arrays()), 3, 3)
        return exact(map_fn(fun, init_fn(offset), 0, **options)[1])

    same(script)


@pytest.mark.parametrize(("mb_size", "carry"), [(1, 0), (3, None)])
def test_function_of_one_row(same, mb_size, carry):
    def fun(row, carry):
        return row["y"].sum(), jax.tree.map(lambda total: total + row["x"], carry)

    def script(lib):
        mapper_fn, _ = lib.full_data_mapper(lib.NumpyDataLoader(**arrays()), 2, mb_size)
        return exact(mapper_fn(fun, carry, batched=False))

    same(script)


def test_own_host_loader(same):
    def script(lib):
        loader = counter(lib)
        init_fn, batch_fn, _ = lib.random_reference_data(loader, 3, 3)
        drawn, calls = run(batch_fn, init_fn(first=1), 7)[1], loader.calls
        init_fn, map_fn, _ = lib.full_reference_data(loader, 3, 3)
        mapper_fn, _ = lib.full_data_mapper(loader, 3, 3)
        options = {"masking": True, "information": True}
        passes = [map_fn(with_information, init_fn(), 0, **options)[1]]
        for _ in range(2):
            passes.append(mapper_fn(with_information, 0, **options))
            jax.effects_barrier()
        return exact([drawn, passes]), calls, loader.calls, len(loader.chains)

    same(script)


def test_own_device_loader(same):
    def script(lib):
        class Window(lib.DeviceDataLoader):
            static_information = {"observation_count": 10}  # noqa: RUF012
            _format = {"x": jax.ShapeDtypeStruct((), np.int32)}  # noqa: RUF012

            def init_random_data(self, first):
                return jnp.array(first)

            def get_random_data(self, state, batch_size):
                x = (state + jnp.arange(batch_size)) % 10
                return state + 1, ({"x": x}, lib.MiniBatchInformation(10, x > 0, batch_size))

            def get_full_data(self):
                return {"x": jnp.arange(10)}

        init_fn, batch_fn, _ = lib.random_reference_data(Window(), 1, 3)
        state, drawn = run(batch_fn, init_fn(first=7), 4)
        init_fn, map_fn, _ = lib.full_reference_data(Window(), 3, 3)
        return exact([state.state, drawn, map_fn(per_batch, init_fn(), 0, masking=True)[1]])

    same(script)


def test_potentials_of_jax_sgmc_take_these_batches(same):
    def script(lib):
        potential = importlib.import_module("jax_sgmc.potential")
        model = {"prior": lambda t: -t, "likelihood": lambda t, row: t * row["x"]}
        loader = lib.NumpyDataLoader(**arrays())
        init_fn, batch_fn, _ = lib.random_reference_data(loader, 1, 10)
        _, batch = batch_fn(init_fn(shuffle=True), information=True)
        init_fn, map_fn, _ = lib.full_reference_data(loader, 2, 3)
        estimate = potential.minibatch_potential(**model)(2.0, batch)[0]
        total = potential.full_potential(**model)(2.0, init_fn(), map_fn)[0]
        return round(float(estimate), 3), round(float(total), 3)

    assert same(script) == (-88, -88)


def host(lib):
    loader = lib.NumpyDataLoader(**arrays())
    loader.register_random_pipeline(1, 2)
    return loader


def device(lib):
    return lib.DeviceNumpyDataLoader(**arrays())


def draw(lib, **options):
    init_fn, batch_fn, _ = lib.random_reference_data(host(lib), 2, 2)
    return batch_fn(init_fn(), **options)


class Duck:
    static_information = {"observation_count": 10}  # noqa: RUF012


MISTAKES = {
    "unequal lengths": lambda lib: lib.NumpyDataLoader(x=np.ones(3), y=np.ones(4)),
    "unequal on the device": lambda lib: lib.DeviceNumpyDataLoader(x=np.ones(3), y=np.ones(4)),
    "scalar field": lambda lib: lib.NumpyDataLoader(x=1.0),
    "strings on the device": lambda lib: lib.DeviceNumpyDataLoader(x=np.array(["a"])),
    "list that needs a copy": lambda lib: lib.NumpyDataLoader(copy=False, x=[1, 2]),
    "no fields": lambda lib: lib.NumpyDataLoader().register_random_pipeline(1, 1),
    "large random batch": lambda lib: host(lib).register_random_pipeline(1, 11),
    "large ordered batch": lambda lib: host(lib).register_ordered_pipeline(1, 11),
    "no random batch size": lambda lib: host(lib).register_random_pipeline(),
    "no ordered batch size": lambda lib: host(lib).register_ordered_pipeline(),
    "epochs without shuffle": lambda lib: host(lib).register_random_pipeline(1, 2, True),
    "negative seed": lambda lib: host(lib).register_random_pipeline(1, 2, seed=-1),
    "float seed": lambda lib: host(lib).register_random_pipeline(1, 2, seed=0.5),
    "unknown chain": lambda lib: host(lib).get_batches(1),
    "saving an unknown chain": lambda lib: host(lib).save_state(1),
    "foreign checkpoint": lambda lib: host(lib).load_state(0, {"other": 1}),
    "own loader without save": lambda lib: counter(lib).save_state(0),
    "own loader without load": lambda lib: counter(lib).load_state(0, {}),
    "abstract host loader": lambda lib: lib.HostDataLoader(),
    "abstract device loader": lambda lib: lib.DeviceDataLoader(),
    "large batch": lambda lib: lib.random_reference_data(host(lib), 1, 11),
    "empty batch": lambda lib: lib.random_reference_data(host(lib), 1, 0),
    "empty cache": lambda lib: lib.random_reference_data(host(lib), 0, 1),
    "cache on the device": lambda lib: lib.random_reference_data(device(lib), 2, 1),
    "arrays for a loader": lambda lib: lib.random_reference_data(arrays(), 1, 1),
    "no base class": lambda lib: lib.random_reference_data(Duck(), 1, 1),
    "too many devices": lambda lib: draw(lib, device_count=jax.device_count() + 1),
    "large full batch": lambda lib: lib.full_reference_data(device(lib), 1, 11),
    "no full batch size": lambda lib: lib.full_reference_data(host(lib)),
    "full pass without base class": lambda lib: lib.full_reference_data(Duck(), 1, 1),
    "offset past the end": lambda lib: lib.full_reference_data(device(lib), 2, 2)[0](10),
    "mapper without loader": lambda lib: lib.full_data_mapper(),
    "masking one row": lambda lib: lib.full_data_mapper(host(lib))[0](
        per_batch, 0, masking=True, batched=False
    ),
    "scalar without masking": lambda lib: lib.full_data_mapper(host(lib), 1, 5)[0](
        lambda batch, carry: (batch["x"].sum(), carry), 0
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_raise_the_same_type(original, ours, mistake):
    with pytest.raises(Exception, match=r".") as expected:
        MISTAKES[mistake](original)
    with pytest.raises(expected.type):
        MISTAKES[mistake](ours)


@pytest.mark.parametrize(
    "name", ["random_reference_data", "full_reference_data", "full_data_mapper"]
)
def test_cache_larger_than_the_data_warns(same, name):
    def script(lib):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            getattr(lib, name)(host(lib), 2, 5)
            assert not caught
            getattr(lib, name)(host(lib), 3, 4)
        return [(w.category, str(w.message)[:14]) for w in caught]

    assert same(script) == [(UserWarning, "Cached batches")]
