BONUS = 1.0


def get_bonus():
    return BONUS
