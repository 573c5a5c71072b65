from enum import StrEnum


class Task(StrEnum):
    classification = "classification"
    regression = "regression"
