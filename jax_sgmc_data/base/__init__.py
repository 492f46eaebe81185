"""Small pieces that all parts share, and that import none of them."""
