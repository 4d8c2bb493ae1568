"""The text adapter of cartpole.yaml. Each method is optional."""

import math

FALLEN = 12  # degrees from upright, at which Gymnasium ends the episode


class CartPole:
    def prompt(self, observation, info):
        return f"Do you push left or right? The pole is falling {side(tilt(observation))}."

    def demonstrate(self, observation, info, rng):
        """A scripted policy: for demonstrations, the audit, and a score to compare with."""
        return side(tilt(observation))

    def outlook(self, observation, info):
        """The environment gives 1 for every step, good or bad, so `env_return` goes by this."""
        return -10 * abs(tilt(observation))

    def draw(self, axes, replays, colours):
        """The picture in the report and in `play`: each policy's pole angle, step by step."""
        for limit in (-FALLEN, FALLEN):
            axes.axhline(limit, color=colours["red"], linewidth=0.8, label="the pole has fallen")
        for replay in replays:
            axes.plot([math.degrees(angle) for _, _, angle, _ in replay.shown], **replay.style)
        axes.set(xlabel="step", ylabel="the pole's angle, in degrees to the right", ylim=(-16, 16))
        axes.locator_params(integer=True)
        axes.grid(axis="y")


def tilt(observation):
    """The pole's angle half a second from now."""
    _, _, angle, spin = observation
    return float(angle + 0.5 * spin)


def side(value):
    return "right" if value > 0 else "left"
