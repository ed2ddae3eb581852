from django.dispatch import Signal

#: Sent between units of work, outside any transaction, for periodic chores such as statistics.
#: Receivers must be cheap when nothing is due.
idle = Signal()

#: Sent once when an alert starts and once when it ends, by whichever process notices, with
#: ``alert`` (a ``monitoring.alerts.Alert``).
alert_raised = Signal()
alert_cleared = Signal()
