from mmguard.integrations.mmdet.safe_ops import *  # noqa: F403
