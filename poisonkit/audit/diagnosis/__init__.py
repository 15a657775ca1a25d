"""Diagnosis by repair: a defect is named by the transformation that makes its rows fit a model of the other rows."""
