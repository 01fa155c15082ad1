//! porcupine-rs needs criterion for its own benchmarks alone. The real one adds a minute to each build.
