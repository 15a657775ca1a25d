"""The offline data that RLlib records as Parquet."""
