"""The victims: one file each, with a config and its losses."""
