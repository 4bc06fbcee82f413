"""What is predicted. A `Task` holds all that depends on the kind of label, so nothing else asks which kind it is.

To add a task NAME, write its subclass of `Task` in NAME.py here, and add NAME to `config.labels.TaskName`.
"""

from jaxdomain.tasks.inference import fit_task, infer_task
from jaxdomain.tasks.metrics import Metric
from jaxdomain.tasks.task import Task

__all__ = ["Metric", "Task", "fit_task", "infer_task"]
