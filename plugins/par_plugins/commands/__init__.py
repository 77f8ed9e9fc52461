"""The subcommands of `par`."""
