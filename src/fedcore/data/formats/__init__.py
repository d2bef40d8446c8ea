"""One module for each family of formats. Each imports its libraries only when it reads."""

from fedcore.data.formats import cicids, femnist, flamby, generated, graphs, images, molecules, table

__all__ = ["cicids", "femnist", "flamby", "generated", "graphs", "images", "molecules", "table"]
