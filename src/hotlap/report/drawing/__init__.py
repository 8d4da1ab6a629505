"""A chart is laid out once, as shapes. `svg` paints them for the page, and `png` for a file."""
