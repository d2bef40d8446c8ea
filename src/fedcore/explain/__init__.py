"""SHAP and LIME, at a site; and the sums from which the server makes one explanation of all sites."""
