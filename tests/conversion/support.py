"""What the tests of conversion share."""

from pathlib import Path

from tests.support import relative_error

FIXTURES = Path(__file__).parent / "fixtures"


def assert_parity(actual, expected, tolerance=1e-4):
    error = relative_error(actual, expected)
    print(f"relative error {error:.1e}")
    assert error < tolerance
