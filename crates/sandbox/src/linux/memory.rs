//! Reads the available memory of the machine and of each cgroup that contains this process.

use std::{fs, path::Path};

struct CgroupLayout {
    controller: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    cache_field: &'static str,
}

const CGROUP_V1: CgroupLayout = CgroupLayout {
    controller: "memory",
    limit_file: "memory.limit_in_bytes",
    usage_file: "memory.usage_in_bytes",
    cache_field: "total_inactive_file",
};
const CGROUP_V2: CgroupLayout = CgroupLayout {
    controller: "",
    limit_file: "memory.max",
    usage_file: "memory.current",
    cache_field: "inactive_file",
};

pub fn get_available_memory() -> Option<u64> {
    read_available_memory(Path::new("/"))
}

fn read_available_memory(root: &Path) -> Option<u64> {
    let machine_kib = read_numeric_field(&root.join("proc/meminfo"), "MemAvailable:");
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let cgroup_bytes = memberships.lines().filter_map(|line| {
        let fields: Vec<_> = line.splitn(3, ':').collect();
        let [_, controller, path] = fields[..] else { return None };
        let layout =
            [CGROUP_V1, CGROUP_V2].into_iter().find(|layout| layout.controller == controller)?;
        let mount_point = root.join("sys/fs/cgroup").join(controller);
        let cgroups = Path::new(path.trim_start_matches('/')).ancestors();
        cgroups
            .filter_map(|cgroup| read_cgroup_available_memory(&mount_point.join(cgroup), &layout))
            .min()
    });
    cgroup_bytes.chain(machine_kib.map(|kib| kib * 1024)).min()
}

/// Returns `None` if the cgroup in `directory` has no limit.
fn read_cgroup_available_memory(directory: &Path, layout: &CgroupLayout) -> Option<u64> {
    let read_number =
        |file| fs::read_to_string(directory.join(file)).ok()?.trim().parse::<u64>().ok();
    // The kernel reclaims this cache before it kills a process.
    let cache_bytes =
        read_numeric_field(&directory.join("memory.stat"), layout.cache_field).unwrap_or(0);
    let used_bytes = read_number(layout.usage_file)?.saturating_sub(cache_bytes);
    Some(read_number(layout.limit_file)?.saturating_sub(used_bytes))
}

fn read_numeric_field(file: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(file)
        .ok()?
        .split_whitespace()
        .skip_while(|word| *word != name)
        .nth(1)?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn available_memory_is_minimum_across_cgroups() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        };
        write("proc/meminfo", "MemTotal: 16 kB\nMemAvailable:    8 kB\n");
        assert_eq!(read_available_memory(root.path()), Some(8192));
        write("proc/self/cgroup", "0::/pod/own\n");
        write("sys/fs/cgroup/pod/own/memory.max", "max\n");
        write("sys/fs/cgroup/pod/memory.max", "1000\n");
        write("sys/fs/cgroup/pod/memory.current", "900\n");
        write("sys/fs/cgroup/pod/memory.stat", "anon 600\ninactive_file 300\n");
        assert_eq!(read_available_memory(root.path()), Some(400));
        write("proc/self/cgroup", "4:memory:/not/mounted/here\n");
        write("sys/fs/cgroup/memory/memory.limit_in_bytes", "500\n");
        write("sys/fs/cgroup/memory/memory.usage_in_bytes", "450\n");
        assert_eq!(read_available_memory(root.path()), Some(50));
    }
}
