"""CSV, TSV and Parquet files, directories of them, and data frames. Import pyarrow-based modules lazily."""
