"""Models with a train_step of their own, written as users write them on each backend."""

import keras

from tests.adapters.keras.support import ON_JAX

if ON_JAX:
    import jax
else:
    import tensorflow as tf


class Custom(keras.Model):
    """Keeps its loss in a Mean of another name. Subclasses change what is done with the gradients."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tracker = keras.metrics.Mean(name="total")

    def report(self, loss):
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}

    def apply(self, grads):
        if not ON_JAX:
            self.optimizer.apply_gradients(zip(grads, self.trainable_variables, strict=True))
            return
        variables = self.optimizer.variables, self.trainable_variables
        optimizer, weights = ([variable.value for variable in group] for group in variables)
        weights, optimizer = self.update(optimizer, grads, weights)
        for variable, value in zip(variables[0] + variables[1], optimizer + weights, strict=True):
            variable.assign(value)

    def update(self, optimizer, grads, weights):
        return self.optimizer.stateless_apply(optimizer, grads, weights)

    def loss_of(self, y, predicted):
        return self.compute_loss(y=y, y_pred=predicted)

    def tensorflow_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(data[1], self(data[0], training=True))
        self.apply(tape.gradient(loss, self.trainable_variables))
        return self.report(loss)

    def jax_step(self, state, data):
        def loss_of(weights):
            return keras.ops.mean((self.stateless_call(weights, state[1], data[0])[0] - data[1]) ** 2)

        loss, grads = jax.value_and_grad(loss_of)(state[0])
        groups = (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )
        mapping = [
            pair for group, values in zip(groups, state, strict=True) for pair in zip(group, values, strict=True)
        ]
        with keras.StatelessScope(mapping) as scope:
            self.apply(grads)
            logs = self.report(loss)
        return logs, tuple([scope.get_current_value(variable) for variable in group] for group in groups)

    train_step = jax_step if ON_JAX else tensorflow_step


class ReturnsItsLoss(Custom):
    def report(self, loss):
        return {"loss": loss}


class NamedTracker(Custom):
    def report(self, loss):
        next(metric for metric in self.metrics if metric.name == "loss").update_state(loss)
        return {metric.name: metric.result() for metric in self.metrics}


class UnlistedTracker(Custom):
    """Its running mean is not among the model's metrics."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        vars(self)["unlisted"] = keras.metrics.Mean(name="elsewhere")

    def report(self, loss):
        self.unlisted.update_state(loss)
        return {"loss": self.unlisted.result()}


class OwnFormula(Custom):
    """Computes its loss without Keras, so that only what it logs tells which value that is."""

    def loss_of(self, y, predicted):
        return keras.ops.mean((predicted - y) ** 2)


class Sums(OwnFormula):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tracker = keras.metrics.Sum(name="sum")


class AveragesASum(Sums):
    def report(self, loss):
        return {"loss": super().report(loss)["loss"] / 6}


class AveragesByHand(OwnFormula):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._tracker.unlock()
        self.average = self.add_weight((), "zeros", trainable=False)

    def report(self, loss):
        average = 0.9 * self.average + 0.1 * loss
        self.average.assign(average)
        return {"loss": average}


class TracksAMean(OwnFormula):
    """Gives the metric named "loss" a running mean."""

    def report(self, loss):
        return NamedTracker.report(self, super().report(loss)["loss"])


class Opaque(OwnFormula):
    """Updates the weights by hand, and shows only a sum of running means."""

    def report(self, loss):
        return {"loss": super().report(loss)["loss"] * 2}

    def apply(self, grads):
        for variable, grad in zip(self.trainable_variables, grads, strict=True):
            variable.assign_sub(0.1 * grad)


class AppliesTwice(Custom):
    def apply(self, grads):
        super().apply(grads)
        super().apply(grads)


class Accumulating(Custom):
    """Applies the mean of two gradients, under a condition."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._tracker.unlock()
        self.count = self.add_weight((), "zeros", "int32", trainable=False)
        self.sums = [self.add_weight(weight.shape, "zeros", trainable=False) for weight in self.trainable_variables]

    def apply(self, grads):
        self.count.assign((self.count + 1) % 2)
        for total, grad in zip(self.sums, grads, strict=True):
            total.assign_add(grad / 2)
        if ON_JAX:
            super().apply([total.value for total in self.sums])
        else:
            tf.cond(tf.equal(self.count, 0), lambda: Custom.apply(self, self.sums), lambda: None)
        for total in self.sums:
            total.assign(total * keras.ops.cast(self.count, "float32"))

    def update(self, optimizer, grads, weights):
        apply = self.optimizer.stateless_apply
        return jax.lax.cond(
            self.count.value == 0, lambda: apply(optimizer, grads, weights), lambda: (weights, optimizer)
        )


class Conditional(Custom):
    """Applies the gradients under a condition that holds. For TensorFlow."""

    def apply(self, grads):
        scaled = [self.optimizer.scale_loss(grad) for grad in grads]
        tf.cond(self.optimizer.iterations >= 0, lambda: Custom.apply(self, scaled), lambda: None)


class Alternating(Custom):
    """Updates its two layers in turn. For TensorFlow."""

    def apply(self, grads):
        def apply_to(part):
            self.optimizer.apply(grads[part], self.trainable_variables[part])

        is_even = tf.equal(self.optimizer.iterations % 2, 0)
        tf.cond(is_even, lambda: apply_to(slice(2)), lambda: apply_to(slice(2, 4)))
