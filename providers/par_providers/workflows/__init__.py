"""The workflows service: one interpreter, and two engines that say where its steps run."""
