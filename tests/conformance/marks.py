"""Reads the sample's bar codes from what LeRobot returns. It imports nothing of ours."""


def mark(picture, threshold=0.5):
    """(serial, step) from the top strip of a (C, H, W) picture."""
    _, height, width = picture.shape
    threshold *= 1 if picture.is_floating_point() else 255
    cells = (picture[:, height // 24, int((cell + 0.5) * width / 24)].float().mean() for cell in range(24))
    bits = "".join(str(int(cell > threshold)) for cell in cells)
    return int(bits[:10], 2), int(bits[14:], 2)


def joint_mark(data, key, vector):
    names = data.meta.features[key]["names"]
    first = next(name for name in ("arm_0", "left_arm_0", "joint_position_0") if name in names)
    return divmod(round(float(vector[names.index(first)]) * 2**20), 1024)


def trace(data, rows=None):
    """Checks that each row's pictures, state and action belong together. Returns their (serial, step)."""
    state, action = (
        ("joint_position", "actions") if "actions" in data.meta.features else ("observation.state", "action")
    )
    seen = []
    for row in (data[index] for index in range(len(data))) if rows is None else rows:
        serial, step = joint_mark(data, state, row[state])
        assert (step, joint_mark(data, action, row[action])) == (int(row["frame_index"]), (serial, step + 1))
        for key in data.meta.video_keys:
            assert mark(row[key]) == (serial, step), (key, mark(row[key]), serial, step)
        seen.append((serial, step))
    assert len(seen) == data.meta.total_frames
    return seen
