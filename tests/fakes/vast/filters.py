"""The filter language that Vast's search and instance list share."""

import operator

from tests.fakes.vast import replies

OPERATORS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, allowed: value in allowed,
    "notin": lambda value, barred: value not in barred,
}


def check(conditions, columns):
    for column, tests in conditions.items():
        if column not in columns or not isinstance(tests, dict) or tests.keys() - OPERATORS.keys():
            raise replies.invalid(f"Invalid filter: {column}")


def passes(values, conditions):
    return all(
        values.get(column) is not None and OPERATORS[name](values[column], bound)
        for column, tests in conditions.items()
        for name, bound in tests.items()
    )
