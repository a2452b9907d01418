class Store:
    def __init__(self, name: str) -> None: ...
    def newest(self) -> str:
        return ""

    def clear(self) -> None: ...


def every_series() -> list[str]:
    return []
