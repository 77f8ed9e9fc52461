"""The settings and the needs that every engine has."""

from pydantic import BaseModel, Field

REQUIRES = ("events", "sessions", "tools", "agents")
OPTIONAL = ("approvals", "session_query")


class Config(BaseModel):
    drain_timeout: float = Field(default=30, ge=0, description="Seconds that running steps get to end at shutdown.")
    poll_interval: float = Field(default=0.5, gt=0, description="Seconds between looks at what other processes did.")
    worker_concurrency: int = Field(default=16, ge=1, description="How many runs a worker continues at once.")
