"""Which columns a dense contrast leaves out of an anchor's row."""


class Exclude:
    """Plain integers, as ops and kernels take them."""

    NOTHING = 0
    SELF = 1  # The columns are the anchors, and each skips itself.
    POSITIVES = 2  # Columns with the anchor's label, or with a label below 0.
