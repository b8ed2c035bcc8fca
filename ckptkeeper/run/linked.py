"""Finding out which files steps share by hard links. A copy may have broken them, so only the disk can say."""

from msgspec.structs import replace

from ckptkeeper.run.step import Step
from ckptkeeper.storage import Store, join


def with_links(store: Store, step: Step) -> Step:
    """Returns the step with `shared` filled in. It looks at every file of the items that may have links."""
    if not step.shared:
        return step
    files = {item: store.walk(join(step.folder, item)) for item in step.shared}
    return replace(
        step,
        items=step.items | {item: sum(file.size for file in files[item]) for item in files},
        shared={item: {str(file.identity): file.size for file in files[item] if file.identity} for item in files},
    )
