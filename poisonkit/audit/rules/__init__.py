"""Checks that need no network: ranges, constant runs, copies, jumps, end flags and timestamps."""
