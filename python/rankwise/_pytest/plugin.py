"""The plugin's entry point. Each of these modules is a plugin of its own."""

pytest_plugins = [
    "rankwise._pytest.marker",
    "rankwise._pytest.fixtures",
    "rankwise._pytest.proxy",
    "rankwise._pytest.disabled",
    "rankwise._pytest.repeats",
    "rankwise._pytest.explain",
    "rankwise._pytest.harness",
]
