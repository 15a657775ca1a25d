"""The systems on which detectors may be developed and tuned."""

from functools import partial

from benchmarks.systems.driving_and_teleoperation import simulate_arm, simulate_car
from benchmarks.systems.feedback_control import simulate_insulin, simulate_reactor, simulate_streaming
from benchmarks.systems.gymnasium_tasks import (
    select_acrobot_action,
    select_humanoid_action,
    select_pusher_action,
    simulate_task,
)
from benchmarks.systems.mechanical import simulate_boat, simulate_crane, simulate_drone, simulate_lift
from benchmarks.systems.processes import simulate_battery, simulate_building, simulate_tanks, simulate_warehouse

# Observes only positions and velocities. frame_skip=2 (default 5) reduces the simulation time per row.
HUMANOID_KWARGS = {"frame_skip": 2} | {
    f"include_{name}_in_observation": False for name in ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")
}

# By name: the system and its time limit.
SYSTEMS = {
    "crane": (simulate_crane, 150),
    "tanks": (simulate_tanks, 250),
    "boat": (simulate_boat, 200),
    "lift": (simulate_lift, 160),
    "building": (simulate_building, 192),
    "drone": (simulate_drone, 200),
    "battery": (simulate_battery, 300),
    "warehouse": (simulate_warehouse, 90),
    "acrobot": (partial(simulate_task, "Acrobot-v1", select_acrobot_action), 250),
    "pusher": (partial(simulate_task, "Pusher-v5", select_pusher_action), 100),
    "car": (simulate_car, 200),
    "arm": (simulate_arm, 400),
    "reactor": (simulate_reactor, 240),
    "streaming": (simulate_streaming, 160),
    "insulin": (simulate_insulin, 288),
    "humanoid": (partial(simulate_task, "HumanoidStandup-v5", select_humanoid_action, **HUMANOID_KWARGS), 200),
}
