"""A plan that runs only when something needs what it writes."""

import threading
from collections.abc import Sequence

from .ir.tensor import Buffer
from .plan import Plan


class DeferredPlan:
    """Whoever next uses a buffer that the plan writes finds that it has run.

    What the plan only reads must not change until then. The buffers do not keep this object
    alive, so whatever owns them must.
    """

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._written: Sequence[Buffer] = ()
        self._lock = threading.RLock()

    def defer(self, plan: Plan) -> None:
        self.before_use()
        # A buffer with a guest has an array that a script could look at any time.
        if any(buffer.guests for buffer in plan.written):
            plan.run()
            return
        self._plan, self._written = plan, plan.written
        for buffer in self._written:
            buffer.add_guest(self)

    def before_use(self) -> None:
        with self._lock:
            if (plan := self._plan) is not None:
                self._plan = None
                for buffer in self._written:
                    buffer.remove_guest(self)
                plan.backend.run_with_next(plan.run)

    def after_change(self) -> None:
        """Nothing else changes the buffers while the plan waits."""
