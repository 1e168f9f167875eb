"""Building X and y from a formula and a data frame. `recipe` and `new_rows` need no formulaic."""
