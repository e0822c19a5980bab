"""What every other part uses: argument checks, files and progress."""
