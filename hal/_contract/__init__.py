"""The contract between engines and backends. `hal` exports its public names."""
