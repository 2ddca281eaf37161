"""Running many chains: starts, warm-up, draws, the verdict on them, and what keeps a long run safe."""
