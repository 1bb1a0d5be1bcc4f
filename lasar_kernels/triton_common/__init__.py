"""What the Triton back ends of all ops share."""
