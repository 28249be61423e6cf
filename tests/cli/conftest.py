from tests.cli.shell import shell  # noqa: F401
