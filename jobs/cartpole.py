"""The text adapter of cartpole.yaml. Each method is optional."""


class CartPole:
    def prompt(self, observation, info):
        return f"Do you push left or right? The pole is falling {side(tilt(observation))}."

    def demonstrate(self, observation, info, rng):
        """A scripted driver: for demonstrations, the audit, and a score to compare with."""
        return side(tilt(observation))

    def outlook(self, observation, info):
        """The environment gives 1 for every step, good or bad, so `env_return` goes by this."""
        return -10 * abs(tilt(observation))


def tilt(observation):
    """The pole's angle half a second from now."""
    _, _, angle, spin = observation
    return float(angle + 0.5 * spin)


def side(value):
    return "right" if value > 0 else "left"
