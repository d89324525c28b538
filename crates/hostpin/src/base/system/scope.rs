//! Which processes share a limit, in terms that mean the same in every container.

/// The processes that a limit covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Machine,
    /// Those in the cgroup whose folder has this number, which is never 0.
    Group(u32),
    /// Those confined to these NUMA nodes or fewer, with a bit for each node's number modulo 64.
    Nodes(u64),
}

/// The scopes that a process is in, besides the machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(crate) struct Place {
    /// Its innermost cgroups that have limits, and then zeros.
    pub(crate) groups: [u32; 8],
    /// This is 0 unless it is confined.
    pub(crate) nodes: u64,
}

impl Scope {
    pub(crate) fn holds(self, place: &Place) -> bool {
        match self {
            Self::Machine => true,
            Self::Group(id) => place.groups.contains(&id),
            Self::Nodes(nodes) => place.nodes != 0 && place.nodes & !nodes == 0,
        }
    }
}

impl FromIterator<Scope> for Place {
    fn from_iter<T: IntoIterator<Item = Scope>>(scopes: T) -> Self {
        let mut place = Self::default();
        let mut groups = place.groups.iter_mut();
        for scope in scopes {
            match scope {
                Scope::Machine => {}
                Scope::Group(id) => groups.next().into_iter().for_each(|it| *it = id),
                Scope::Nodes(nodes) => place.nodes = nodes,
            }
        }
        place
    }
}
