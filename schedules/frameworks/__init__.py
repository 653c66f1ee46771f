"""Training frameworks: the policies that each uses, and the layouts that it can run."""
