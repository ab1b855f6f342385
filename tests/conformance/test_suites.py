"""Every case of `zeroulp run`, live where there is a GPU and from recordings where not."""


def test_case(zeroulp_result):
    assert zeroulp_result["status"] == "exact"
