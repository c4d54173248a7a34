"""A `Scenario` as a program."""
