"""One step of each optimizer."""

from numbaconv.core.formulas.primitives import Value, square_root, where_positive


# An infinite parameter times a decay of zero would be NaN, hence each `where_positive`.
def sgd(data: Value, grad: Value, decay: Value, rate: Value) -> tuple:
    return (data - rate * (grad + decay * where_positive(data, decay)),)


def sgd_with_momentum(
    data: Value,
    grad: Value,
    velocity: Value,
    decay: Value,
    momentum: Value,
    undamped: Value,
    velocity_rate: Value,
    grad_rate: Value,
) -> tuple:
    grad = grad + decay * where_positive(data, decay)
    velocity = momentum * velocity + undamped * grad
    return data - (velocity_rate * velocity + grad_rate * grad), velocity


def approach_one(share: Value, weight: Value) -> tuple:
    """One step of Adam's bias correction, `1 - beta ** steps`, where `weight` is `1 - beta`."""
    return (share + weight - weight * share,)


def adam(
    data: Value,
    grad: Value,
    mean: Value,
    mean_square: Value,
    decay: Value,
    retained: Value,
    rate: Value,
    epsilon: Value,
    mean_weight: Value,
    square_weight: Value,
    mean_share: Value,
    square_share: Value,
) -> tuple:
    """The averages start at zero, so each is divided by its bias correction, or `share`.

    Adam's weight decay joins the gradient. AdamW's leaves only a `retained` share of the data.
    """
    grad = grad + decay * where_positive(data, decay)
    mean = mean + mean_weight * (grad - mean)
    mean_square = mean_square + square_weight * (grad * grad - mean_square)
    size = (square_root(mean_square / square_share) + epsilon) * mean_share
    return data * retained - rate * mean / size, mean, mean_square
