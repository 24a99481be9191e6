"""The printing helpers, under the name by which release 0.1.0 had them."""

from paddle_tune.printing import counted, first_few, notice, notice_some, print_table, printable

__all__ = ["counted", "first_few", "notice", "notice_some", "print_table", "printable"]
