"""Turns named flat arrays, one row per transition, into transitions, whichever format holds them."""
