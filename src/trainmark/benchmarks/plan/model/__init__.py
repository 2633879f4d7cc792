"""The analytic model of a training step, and its calibration."""
