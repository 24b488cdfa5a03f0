import psutil
import pytest

from batchfit.core import host

MIB = 1 << 20


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".", 1)).write_text(str(text))


def test_the_tightest_v2_ancestor_binds_and_its_cache_counts_as_free(tmp_path):
    write(tmp_path, cgroup="0::/job/step\n")
    write(tmp_path / "job", memory_max=500 * MIB, memory_current=400 * MIB, memory_stat=f"inactive_file {50 * MIB}\n")
    write(tmp_path / "job/step", memory_max="max", memory_current=1, memory_stat="")
    assert host.available_bytes(tmp_path / "cgroup", tmp_path) == 150 * MIB


def test_v1_inside_a_container_where_only_the_root_is_mounted(tmp_path):
    write(tmp_path, cgroup="5:cpu:/docker/a\n4:memory:/docker/a\n")
    write(tmp_path / "memory", memory_limit_in_bytes=300 * MIB, memory_usage_in_bytes=100 * MIB, memory_stat="")
    assert host.available_bytes(tmp_path / "cgroup", tmp_path) == 200 * MIB


def test_without_a_cgroup_limit_or_under_a_looser_one_the_machine_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_machine_room", lambda: 123 * MIB)
    write(tmp_path, memory_max=100 * MIB, memory_current=0, memory_stat="")
    assert host.available_bytes(tmp_path / "none", tmp_path) == 123 * MIB
    write(tmp_path, cgroup="0::/\n", memory_max=500 * MIB)
    assert host.available_bytes(tmp_path / "cgroup", tmp_path) == 123 * MIB


def test_active_page_cache_is_free_too_unless_it_is_mapped(tmp_path):
    stat = f"inactive_file {10 * MIB}\nactive_file {300 * MIB}\nfile_mapped {100 * MIB}\n"
    write(tmp_path, cgroup="0::/\n", memory_max=500 * MIB, memory_current=480 * MIB, memory_stat=stat)
    assert host.available_bytes(tmp_path / "cgroup", tmp_path) == 230 * MIB


def test_the_machines_figure_is_psutils(tmp_path):
    assert host.available_bytes(tmp_path / "none") == pytest.approx(psutil.virtual_memory().available, rel=0.2)
