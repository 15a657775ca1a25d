"""The tables, plots and files of a study."""
