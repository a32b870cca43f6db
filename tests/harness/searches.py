"""How long a search through random cases goes on."""

# pytest's --slow sets this before any test is imported.
is_thorough = False


def tries(most):
    """A quarter of them finds most faults, and CI makes them all."""
    return most if is_thorough else -(-most // 4)
