"""Running a set. The parent plans and keeps records without torch; a worker process runs every kernel."""
