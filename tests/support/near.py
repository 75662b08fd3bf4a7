"""A comparison by norm, for results that went through bf16."""


def assert_near(actual, wanted):
    assert actual.shape == wanted.shape
    assert (actual - wanted).norm() <= 0.01 * wanted.norm()
