"""The `memory` service, and the databases that it runs on."""
