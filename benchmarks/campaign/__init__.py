"""The parts of crashes.py: the process that it kills, and the ledgers of what that process had really done."""
