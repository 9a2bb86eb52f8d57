"""The registry of tasks."""

from toughen.core.errors import require_choice
from toughen.training.tasks.objects import ObjectsTask
from toughen.training.tasks.people import PeopleTask
from toughen.training.tasks.photos import PhotosTask
from toughen.training.tasks.task import Task, TaskRequest

# In the order in which they are tried. The last one matches every data set.
TASK_CLASSES: tuple[type[Task], ...] = (
    PeopleTask,
    ObjectsTask,
    PhotosTask,
)


def get_task_class(name: str) -> type[Task]:
    """Look up a task.

    Args:
        name: The value of `--task`.

    Returns:
        The class of the task.

    Raises:
        ToughenError: If no task has that name.
    """
    class_by_name = {task_class.name: task_class for task_class in TASK_CLASSES}
    require_choice("task", name, class_by_name)
    return class_by_name[name]


def select_task(request: TaskRequest) -> tuple[Task, str]:
    """Select the task that the options name, or else the first that matches the data set.

    A task that declines with an assumption has recognized the images, as when faces differ in something other than
    identity. The last task is then selected, because it assumes least.

    Args:
        request: The data set and the options.

    Returns:
        The task, and the assumption behind the selection or "".
    """
    if request.options.task is not None:
        return get_task_class(request.options.task)(request), ""
    *tasks, fallback = (task_class(request) for task_class in TASK_CLASSES)
    for task in tasks:
        if task.matches_dataset():
            return task, task.assumption
        if task.assumption:
            return fallback, task.assumption
    return fallback, ""
