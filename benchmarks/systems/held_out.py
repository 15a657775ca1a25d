"""The systems that the reported figures come from. Do not develop or tune a detector on them."""

from benchmarks.systems.held_out_infrastructure import simulate_aeration, simulate_intersection, simulate_turbine
from benchmarks.systems.held_out_robots import simulate_insertion, simulate_lander, simulate_rover

# By name: the system and its time limit.
SYSTEMS = {
    "rover": (simulate_rover, 250),
    "insertion": (simulate_insertion, 250),
    "lander": (simulate_lander, 300),
    "turbine": (simulate_turbine, 240),
    "aeration": (simulate_aeration, 288),
    "intersection": (simulate_intersection, 180),
}
