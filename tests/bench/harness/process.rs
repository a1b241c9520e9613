//! A process as `/proc` shows it.

use std::{fs, process::Child};

/// Linux reports CPU time in hundredths of a second.
const CLOCK_TICK_US: f64 = 10_000.0;

/// It is killed when dropped.
pub struct ChildGuard(pub Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        self.kill();
    }
}

impl ChildGuard {
    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }

    pub fn list_descendants(&self) -> Vec<u32> {
        let generations = std::iter::successors(Some(list_child_pids(self.0.id())), |parents| {
            (!parents.is_empty())
                .then(|| parents.iter().copied().flat_map(list_child_pids).collect())
        });
        generations.flatten().collect()
    }

    /// User and system time of all its threads, without its children.
    pub fn get_cpu_time_us(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() * CLOCK_TICK_US).sum()
    }

    pub fn get_resident_memory_mib(&self) -> f64 {
        read_memory_mib(self.0.id(), "status", "VmRSS")
    }

    pub fn get_peak_memory_mib(&self) -> f64 {
        read_memory_mib(self.0.id(), "status", "VmHWM")
    }

    pub fn count_file_descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.0.id())).unwrap().count()
    }
}

fn list_child_pids(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// Returns 0 for a process that has exited.
pub fn read_memory_mib(pid: u32, file: &str, field: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let line = text.lines().find(|line| line.starts_with(field));
    line.map_or(0.0, |line| {
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    })
}
